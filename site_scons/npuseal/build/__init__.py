"""The stages from a graph's folder to a sealed bundle. Nothing here knows SCons."""
