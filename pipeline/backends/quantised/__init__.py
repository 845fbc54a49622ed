"""The one form in which every quantised matrix reaches a backend, whatever its checkpoint's format."""
