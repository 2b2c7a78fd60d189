"""Each page reads what it shows, and names the template that draws it."""
