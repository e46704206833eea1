"""The classes that stage authors extend, and the loop that drives them."""
