"""What the command line, the dashboard and the web page share: reads, actions and their wording.

Each of those three only draws. Nothing here is public.
"""
