"""What `import vlnse` offers."""
