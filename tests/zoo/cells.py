"""The forward and backward step of each cell. `faults` selects errors in the backward step."""

import numpy as np


def compute_sigmoid(a):
    return 0.5 + 0.5 * np.tanh(a / 2)


def backpropagate_affine(p, x, h, d_input, d_hidden, faults):
    """Return the parameter gradients of Wx x + Wh h + b, and the cotangent of h."""
    grads = {"Wx": d_input.T @ x, "Wh": d_hidden.T @ h, "b": d_input.sum(0)}
    recurrent = p["Wh"]
    if "transposed" in faults:
        units = h.shape[1]
        recurrent = recurrent.reshape(-1, units, units).swapaxes(1, 2).reshape(-1, units)
    return grads, d_hidden @ recurrent


class Tanh:
    gates, states = 1, ("h",)
    apply_activation = staticmethod(np.tanh)

    @staticmethod
    def compute_derivative(h):
        return 1 - h**2

    def forward(self, p, state, x):
        h = self.apply_activation(x @ p["Wx"].T + state["h"] @ p["Wh"].T + p["b"])
        return {"h": h}, h

    def backward(self, p, x, previous_state, h, cotangents, faults):
        if "bias omitted from derivative" in faults:
            h = self.apply_activation(x @ p["Wx"].T + previous_state["h"] @ p["Wh"].T)
        derivative = self.compute_derivative(
            self.apply_activation(h) if "derivative applied twice" in faults else h
        )
        da = cotangents["h"] * (1 if "derivative missing" in faults else derivative)
        grads, dh = backpropagate_affine(p, x, previous_state["h"], da, da, faults)
        return grads, {"h": dh}


class Relu(Tanh):
    @staticmethod
    def apply_activation(a):
        return np.maximum(a, 0)

    @staticmethod
    def compute_derivative(h):
        return h > 0


class Lstm:
    gates, states = 4, ("h", "c")

    def forward(self, p, state, x):
        a = x @ p["Wx"].T + state["h"] @ p["Wh"].T + p["b"]
        i, f, g, o = a.reshape(len(x), 4, -1).swapaxes(0, 1)
        i, f, g, o = compute_sigmoid(i), compute_sigmoid(f), np.tanh(g), compute_sigmoid(o)
        c = f * state["c"] + i * g
        return {"h": o * np.tanh(c), "c": c}, (i, f, g, o, c)

    def backward(self, p, x, previous_state, saved, cotangents, faults):
        i, f, g, o, c = saved
        tanh_c = np.tanh(c)
        dc = cotangents["c"] + cotangents["h"] * o * (
            1 if "tanh derivative omitted" in faults else 1 - tanh_c**2
        )
        output_derivative = o if "output gate's derivative" in faults else o * (1 - o)
        previous_c = c if "c[t] for c[t-1]" in faults else previous_state["c"]
        gates = [dc * g * i * (1 - i), dc * previous_c * f * (1 - f), dc * i * (1 - g**2)]
        da = np.concatenate([*gates, cotangents["h"] * tanh_c * output_derivative], axis=1)
        grads, dh = backpropagate_affine(p, x, previous_state["h"], da, da, faults)
        return grads, {"h": dh, "c": dc * f}


class Gru:
    gates, states = 3, ("h",)

    def forward(self, p, state, x):
        xr, xz, xn = (x @ p["Wx"].T + p["b"]).reshape(len(x), 3, -1).swapaxes(0, 1)
        hr, hz, hn = (state["h"] @ p["Wh"].T).reshape(len(x), 3, -1).swapaxes(0, 1)
        r, z = compute_sigmoid(xr + hr), compute_sigmoid(xz + hz)
        n = np.tanh(xn + r * hn)
        return {"h": z * state["h"] + (1 - z) * n}, (r, z, n, hn)

    def backward(self, p, x, previous_state, saved, cotangents, faults):
        r, z, n, hn = saved
        dn = cotangents["h"] * (1 - z) * (1 - n**2)
        dr, dz = dn * hn * r * (1 - r), cotangents["h"] * (previous_state["h"] - n) * z * (1 - z)
        d_input = np.concatenate([dr, dz, dn], axis=1)
        reset = 1 if "reset gate omitted" in faults else r
        d_hidden = np.concatenate([dr, dz, dn * reset], axis=1)
        grads, dh = backpropagate_affine(p, x, previous_state["h"], d_input, d_hidden, faults)
        return grads, {"h": dh + cotangents["h"] * z}


CELLS = {"rnn": Tanh(), "relu": Relu(), "lstm": Lstm(), "gru": Gru()}
