"""What a backend is made of. The built-in ones use nothing that a plug-in cannot."""
