"""What the source shows about wasteful transfers. The frames are long gone by then."""
