"""Other projects' checkpoint conventions, read and written. Nothing here imports transformers when it is loaded."""
