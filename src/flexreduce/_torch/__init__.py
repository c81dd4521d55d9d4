"""What reaches into torch's private parts. docs/how-it-works.md lists what it changes, and why."""
