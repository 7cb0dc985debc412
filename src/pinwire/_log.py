"""The one logger of the package."""

import logging

log = logging.getLogger("pinwire")
log.addHandler(logging.NullHandler())
