"""One checkpoint in, one result out."""
