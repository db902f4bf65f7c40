"""Numbers to places. Nothing here touches a file."""
