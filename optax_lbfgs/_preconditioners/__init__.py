"""Shampoo and SOAP: Kronecker preconditioners that are made of gradients and keep no pairs."""
