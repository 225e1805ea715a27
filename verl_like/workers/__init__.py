"""The roles that live on each device."""
