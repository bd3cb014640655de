"""Writers of other formats, for people whose other tools need them."""
