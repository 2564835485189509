"""What `tailrace log` does: verify, dump, repair and back up a data folder."""
