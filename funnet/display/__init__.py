"""Tables and pictures. They know nothing of what they show."""
