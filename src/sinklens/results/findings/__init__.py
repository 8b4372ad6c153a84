"""What results mean, by subject. Every page, table and message is drawn from these findings."""
