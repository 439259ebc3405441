"""Tables and sentences, as terminal text or as a page. `cost` and `compare` report in them."""
