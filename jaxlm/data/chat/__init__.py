"""From a record to a conversation, and from that to tokens and a mask."""
