"""The library for applications. Its public names are in `tenure`."""
