"""Reading pictures, walking folders, and saying whose a picture is."""
