"""The user's data: arrays, pictures and sound, with their labels."""
