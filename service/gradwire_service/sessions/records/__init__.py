"""All that is stored. A field's stored name and its default never change."""
