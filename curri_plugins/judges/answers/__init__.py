"""The built-in judges that check a response against a question's reference answer."""
