"""Each API's requests and replies, as translations onto one job and one event stream."""
