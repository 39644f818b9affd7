"""Where the types of Arrow meet ours: tables as leaves, and leaves as tables. pyarrow is imported only on use."""
