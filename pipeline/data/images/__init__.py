"""Images and videos, decoded as a viewer shows them."""
