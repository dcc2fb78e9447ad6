package sandbox

// Skips reports whether a name below the source stays behind when that is copied.
func (s Source) Skips(name string, isDir bool) bool { return s.skip != nil && s.skip(name, isDir) }
