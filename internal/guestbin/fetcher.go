package guestbin

// Fetcher returns the executable that checks out a git repository. It is apart from the
// agent, so that only the sandboxes that need it pay for it.
func Fetcher() ([]byte, error) {
	fetcher, err := files.ReadFile("bin/paddock-fetch")
	if err != nil {
		return nil, errMissing
	}
	return fetcher, nil
}
