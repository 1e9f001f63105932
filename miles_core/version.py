__version__ = "0.2.0"

# Raised when plugins gain something to rely on. Plugins written for an earlier one keep working.
API_VERSION = 1
