"""What goes into each batch, and what its rows mean for each request. No device or thread is involved."""
