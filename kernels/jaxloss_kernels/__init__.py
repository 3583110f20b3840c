"""How bytes move: row arithmetic and the back ends that run it. Private to jaxloss."""
