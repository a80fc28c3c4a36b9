"""From a running program to a campaign, and replaying its recorded launches."""
