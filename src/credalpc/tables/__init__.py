"""Table files, as people save them: read into typed data frames, and written back."""
