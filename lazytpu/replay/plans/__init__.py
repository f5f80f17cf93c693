"""What a call does, as events that can be compared and performed again."""
