"""What a workshop needs: checked exercises, the lessons themselves, and a check of the machine."""
