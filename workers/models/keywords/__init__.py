"""Keywords and the verification of object tags, from the stored SigLIP 2 embedding."""
