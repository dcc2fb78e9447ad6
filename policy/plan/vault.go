package plan

// The segments of a Vault path that stand for claims of the task's identity.
const (
	NamespaceMark = "{namespace}"
	JobMark       = "{job}"
)

// The ways to ask Vault for a dynamic secret.
const (
	DynamicRead  = "read"
	DynamicWrite = "write"
)

// A VaultSecret says where in Vault a secret is.
type VaultSecret struct {
	// Path is as the vault command takes it, with no data/ for KV version 2.
	Path string `json:"path"`
	// Fields are joined with colons. With none, the secret must have just one.
	Fields []string `json:"fields,omitempty"`
	// Dynamic is empty for a KV engine.
	Dynamic string `json:"dynamic,omitempty"`
	// Data is the body of a write.
	Data map[string]string `json:"data,omitempty"`
}

// A VaultRole is what one profile needs of Vault.
type VaultRole struct {
	Name, Profile string
	Namespaces    []string // with the wildcard *
	Secrets       []VaultSecret
}
