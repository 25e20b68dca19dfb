"""`recut.verify`. It decides what to compare by rules of its own, so that one fault cannot hide in both."""
