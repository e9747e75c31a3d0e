"""Kronecker preconditioners that are made of gradients: the whitening, Shampoo and SOAP."""
