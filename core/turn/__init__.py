"""What the owner of a conversation does: take inputs, and move turns along."""
