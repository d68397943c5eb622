"""The public methods: signals to arrays on the way in, arrays to signals on the way out."""
