"""What an integral circuit is made of, and how a quadrature turns it into blocks. No torch is needed here."""
