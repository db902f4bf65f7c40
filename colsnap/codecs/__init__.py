"""Values to bytes and back. Nothing here touches a file."""
