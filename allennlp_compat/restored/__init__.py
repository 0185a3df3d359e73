"""What the libraries have removed, written again. Each is imported when its old name is used."""
