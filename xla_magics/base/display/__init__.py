"""What every view uses: HTML templates, wrapped text and the look of charts."""
