"""What makes a frozen part cheap, and lets it join gently."""
