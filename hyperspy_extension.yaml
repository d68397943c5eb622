# HyperSpy needs this file beside the entry point. The package adds methods, not classes.
signals: {}
