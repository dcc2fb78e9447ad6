package egress

import (
	"crypto/hmac"
	"crypto/pbkdf2"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

// The libraries for SCRAM build tables when a program starts, which every task would pay for.

const (
	// minIterations is PostgreSQL's default. Fewer would make a proof easier to crack.
	minIterations = 4096
	// maxIterations bounds the work that a server can ask of the supervisor for one login.
	maxIterations = 1_000_000
)

// A scramClient is the client's side of one exchange of SCRAM-SHA-256 (RFC 5802 and RFC 7677).
type scramClient struct {
	password, nonce string
	// header says whether the proof is bound to the server's certificate, and binding is then that one's hash.
	header  string
	binding []byte
	// serverProof is what the server must answer to the client's.
	serverProof string
}

// newSCRAMClient takes the hash of the server's certificate, or nil, and whether the server has offered to bind to it.
func newSCRAMClient(password string, binding []byte, offered bool) *scramClient {
	c := &scramClient{password: preparePassword(password), nonce: rand.Text()}
	switch {
	case binding == nil:
		c.header = "n,,"
	case offered:
		c.header, c.binding = "p=tls-server-end-point,,", binding
	default: // by which a server that did offer it learns that somebody in between removed the offer
		c.header = "y,,"
	}
	return c
}

// hello is the first message, after its header. It has no user, since PostgreSQL knows that already.
func (c *scramClient) hello() string { return "n=,r=" + c.nonce }

// prove answers the server's challenge.
func (c *scramClient) prove(challenge string) (string, error) {
	attributes := append(strings.Split(challenge, ","), "", "")
	encodedSalt, hasSalt := strings.CutPrefix(attributes[1], "s=")
	count, hasCount := strings.CutPrefix(attributes[2], "i=")
	salt, err := base64.StdEncoding.DecodeString(encodedSalt)
	if err != nil || !hasSalt || !hasCount || !strings.HasPrefix(attributes[0], "r="+c.nonce) {
		return "", errors.New("the server failed SCRAM: its challenge is malformed")
	}
	iterations, err := strconv.Atoi(count)
	if err != nil || iterations < minIterations || iterations > maxIterations {
		return "", fmt.Errorf("the server must ask for %d to %d iterations of SCRAM; its administrator can change scram_iterations, and set the password again", minIterations, maxIterations)
	}
	salted, err := pbkdf2.Key(sha256.New, c.password, salt, iterations, sha256.Size)
	if err != nil {
		return "", fmt.Errorf("hash the password: %w", err)
	}

	encode := base64.StdEncoding.EncodeToString
	answer := "c=" + encode(append([]byte(c.header), c.binding...)) + "," + attributes[0]
	transcript := c.hello() + "," + challenge + "," + answer
	c.serverProof = "v=" + encode(hmacSHA256(hmacSHA256(salted, "Server Key"), transcript))
	proof := hmacSHA256(salted, "Client Key")
	stored := sha256.Sum256(proof)
	subtle.XORBytes(proof, proof, hmacSHA256(stored[:], transcript))
	return answer + ",p=" + encode(proof), nil
}

// verify checks the server's last message.
func (c *scramClient) verify(outcome string) error {
	proof, _, _ := strings.Cut(outcome, ",")
	if !hmac.Equal([]byte(proof), []byte(c.serverProof)) {
		return errors.New("the server failed SCRAM: it has not proved that it knows the password")
	}
	return nil
}

func hmacSHA256(key []byte, text string) []byte {
	mac := hmac.New(sha256.New, key)
	mac.Write([]byte(text))
	return mac.Sum(nil)
}

// preparePassword does the mapping and the normalisation of SASLprep (RFC 4013). It leaves out the
// prohibitions, under which PostgreSQL takes a password as it is. Few such passwords would be changed.
func preparePassword(password string) string {
	if !utf8.ValidString(password) {
		return password
	}
	return norm.NFKC.String(strings.Map(func(r rune) rune {
		switch {
		case unicode.Is(unicode.Zs, r), r == '\u200b':
			return ' '
		case strings.ContainsRune("\u00ad\u034f\u1806\u180b\u180c\u180d\u200c\u200d\u2060\ufeff", r), '\ufe00' <= r && r <= '\ufe0f':
			return -1
		}
		return r
	}, password))
}
