"""`opvet lint`: reads source with `ast`. Nothing here imports torch or the code that it reads."""
