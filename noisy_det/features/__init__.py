"""What a frozen backbone sees in images."""
