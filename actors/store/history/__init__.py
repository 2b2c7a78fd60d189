"""What has happened: attempts by period, dead jobs by cause, and what operators did."""
