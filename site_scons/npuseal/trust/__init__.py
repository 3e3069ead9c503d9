"""Who is trusted, and what they approved. Bytes in, values out: nothing here touches a file."""
