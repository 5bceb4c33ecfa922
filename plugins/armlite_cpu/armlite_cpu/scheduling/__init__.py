"""Operations, and how they are joined into bands and shared among threads."""
